"""Face detectors, landmark models, and the refinement of their results.

`faces` defines the `Detector` interface, which `yunet` and `retinaface` implement. `subject_search` finds the main face
of a photograph, `refiner` verifies and refines one candidate, and `fan` replaces a detector's landmarks.
"""

"""Extracting one person's aligned face crops from a video.

`detection` finds the faces of each frame, and `tracker` links them into tracklets (`tracklet`), using the cues of
`appearance`. `track` runs these and selects the main subject's tracklet, and `warnings` reports unusual files.
A tracklet is a sequence of detections of one person.
"""

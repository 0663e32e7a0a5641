"""The class labels in a face segmentation mask. They are those of the BiSeNet model, and a user's masks must match.

`BROW`, `EYE`, `EAR` and `LIP` are each the first of a pair of classes. The second has the next label. The pairs are the
two sides of the face, and for `LIP` the upper and the lower lip. 0 is the background, `MOUTH` is the inside of the
mouth, and `LABEL_COUNT` includes the classes that have no constant here.
"""

SKIN = 1
BROW = 2
EYE = 4
GLASSES = 6
EAR = 7
NOSE = 10
MOUTH = 11
LIP = 12
NECK = 14
CLOTHES = 16
HAIR = 17
LABEL_COUNT = 19

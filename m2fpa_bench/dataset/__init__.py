"""Reading datasets into tables of samples, and the protocols that split them into training, gallery and probe sets."""

"""Upper bounds on inputs, which turn a damaged or absurd input into an error. Each lies well above real use."""

MAX_IMAGE_PIXELS = 100_000_000

# Text files and tables. `MAX_ROWS` also limits the number of files in a dataset.
MAX_ROWS = 5_000_000
MAX_COLUMNS = 500
MAX_LINE_LENGTH = 20_000
MAX_PROTOCOL_BYTES = 1_000_000

# Models and evaluation. The input size is in pixels a side, and the layers are a checkpoint's network blocks.
MAX_MODEL_PARAMETERS = 1_000_000_000
MAX_MODEL_INPUT_SIZE = 1024
MAX_MODEL_LAYERS = 200
MAX_BATCH_SIZE = 65_536
MAX_SEED = 2**63 - 1
# The number of floats in one stored file of model outputs.
MAX_EMBEDDING_VALUES = 1_000_000_000

MAX_TRAINING_BATCH_SIZE = 16_384
MAX_TRAINING_STEPS = 1_000_000_000
MAX_TRAINING_SEED = 2**64 - 1

# insightface's .bin files of verification pairs.
MAX_PACK_BYTES = 2_000_000_000
MAX_PACK_IMAGES = 1_000_000

# `MAX_VIDEO_PIXELS` applies to one frame.
MAX_VIDEO_SECONDS = 3600
MAX_VIDEO_FRAMES = 500_000
MAX_VIDEO_PIXELS = 40_000_000
MAX_VIDEO_BYTES = 50_000_000_000

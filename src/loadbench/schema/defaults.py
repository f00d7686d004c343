"""The defaults that settings, stored plans and backends' requests share."""

MODEL = "resnet50"
IMAGE_SIZE = 224
AUGMENT = "basic"
SEED = 0
WINDOW_S = 2.0
# For a sweep whose trials cost little beyond their window. Twice as many of these short trials
# are as precise, and can be spent where they are needed.
QUICK_WINDOW_S = 1.0
REPEATS = 3
TIMEOUT_S = 120.0
# The workers on all ranks that will read shards: eight for each of eight GPUs.
TOTAL_WORKERS = 64
PROFILE_BUDGET_S = 60.0

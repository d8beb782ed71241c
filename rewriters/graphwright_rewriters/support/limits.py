"""The sizes past which a request is refused."""

MAX_PROTO_BYTES = 2**31 - 1
"""The most that one protocol buffer can hold, and so the most that a gzipped file may unpack to."""

MAX_TEXT_BYTES = 256 * 2**20
"""The largest text model. Text parses at a few megabytes a second."""

MAX_FILES = 100_000
MAX_NODES = 5_000_000
MAX_NESTING = 100
"""How deep messages may nest. For a binary model, this is the protobuf parser's own limit."""

MAX_PIPELINE_CHARACTERS = 100_000
MAX_PIPELINE_PASSES = 1_000
MAX_PIPELINE_NESTING = 8
MAX_REPEATS = 32
"""How often a `repeat` runs any one of its passes."""

PROFILE_SECONDS, TUNE_SECONDS = 60, 300
"""The budgets of a request that names none."""
MAX_WORKLOADS = 16
"""The samples and sets of shapes that one request has timed."""

MAX_PATTERNS, MAX_PATTERN_CHARACTERS = 100, 1_000
MAX_EXPLAINED = 20_000
"""The nodes whose history a report holds."""

MAX_LISTED = 1_000
"""The length at which a list in a report is cut."""

"""Sizes past which Rondel refuses instead of slowing to a halt."""

MEGABYTE = 1024 * 1024

FLOW_FILE_BYTES = 5 * MEGABYTE
NESTING = 32
STEPS = 2_000
REPAIRS = 2
"""How often a model is asked again for a reply that could not be read."""
VALUE_BYTES = 32 * MEGABYTE
ATTACHMENT_BYTES = 20 * MEGABYTE
TRY_BYTES = 100 * MEGABYTE
PDF_PAGES = 600
ITEMS = 1_000_000
DOCUMENT_BYTES = 50 * MEGABYTE
WORKBOOK_BYTES = 100 * MEGABYTE
WORKBOOK_CELLS = 2_000_000
# Temporal allows 2,000 pending activities and 2 MB of state across a continue-as-new.
STEPS_AT_ONCE = 1_000
LANES_AFTER_A_BATCH = 16
"""Once a run has used a provider's batch, at least this many free items go at once, so that it can catch up."""

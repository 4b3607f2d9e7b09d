"""The deterministic interpreter. It walks a flow's skeleton and never sees its text.

Only the histories of the current format have to replay. After an upgrade, runs in flight go on from the store.
"""

from rondel_workflows.workflow import GivingSeal, RunWorkflow

__all__ = ["GivingSeal", "RunWorkflow"]

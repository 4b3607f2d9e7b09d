"""The deterministic interpreter. It walks a flow's skeleton and never sees its text.

A change here must replay the histories of runs in flight: guard it with `workflow.patched`.
"""

from rondel_workflows.workflow import RunWorkflow

__all__ = ["RunWorkflow"]

"""A team's own workflow, in Temporal's sandbox."""

from temporalio import workflow

from rondel.temporal import FlowOutcome, run_flow


@workflow.defn
class Publish:
    @workflow.run
    async def run(self, flow: str, options: dict) -> FlowOutcome:
        return await run_flow(flow, **options)

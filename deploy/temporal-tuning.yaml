# The settings of Rondel's embedded engine that suit any server.
# On a dev server, a turn costs five times as much without them.
system.enableActivityEagerExecution: [{value: true}]
history.transferProcessorMaxPollRPS: [{value: 1000}]
history.workflowIdReuseMinimalInterval: [{value: 0s}]
history.timerProcessorMaxPollRPS: [{value: 1000}]
history.timerProcessorMaxTimeShift: [{value: 50ms}]

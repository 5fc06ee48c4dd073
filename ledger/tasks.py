from agentdebug.runs.kinds import Kind
from ledger import compensations, settlements

RUN_KINDS = {
    "settle": Kind("production", settlements.perform, settlements.give_up),
    "compensate": Kind("production", compensations.perform, compensations.give_up),
}

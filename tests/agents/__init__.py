from align.agents import make_agent
from align.options import AgentOptions, resolve


def agent(algorithm, env, **options):
    return make_agent(resolve(AgentOptions, {"algorithm": algorithm, "env": env} | options))


def trained(algorithm, env, **options):
    learner = agent(algorithm, env, **options)
    while learner.done < learner.steps:
        learner.step()
        if learner.options.stop_at and learner.done % 5120 == 0:
            learner.validate()
    return learner

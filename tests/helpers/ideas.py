"""A user's own file of losses, hooks and budgets."""

from opd_jax.objectives.divergences import kl


def reads_everything(tokens):
    divergence = kl(tokens.student, tokens.teacher)
    past, to_base = tokens.past(divergence), kl(tokens.student, tokens.reference("base"))
    metrics = {
        **{"position": tokens.position, "step_seen": tokens.step, "source": tokens.source},
        **{"own_reward": tokens.reward, "group_reward": tokens.group_reward, "to_base": to_base},
        **{"past": past, "mean_of_past": tokens.sequence_mean(past), "baseline": tokens.future_baseline(divergence)},
    }
    return divergence / (1 + metrics["mean_of_past"]) + to_base / tokens.step + 0 * tokens.future(0.0), metrics


def to_two_references(tokens):
    metrics = {f"to_{name}": kl(tokens.student, tokens.reference(name)) for name in ("base", "other")}
    return kl(tokens.student, tokens.teacher), metrics


def by_reward(tokens):
    return tokens.reward * kl(tokens.student, tokens.teacher)


def above_its_mean(tokens):
    divergence = kl(tokens.student, tokens.teacher)
    return divergence * (divergence > tokens.sequence_mean(divergence))


def odd_length(response, row, length):
    return length % 2


def by_order(group, step):
    for number, rollout in enumerate(group):
        rollout.weight = number
    group[-1].teacher_context = f"{group[-1].row['answer']} at {step}"


def drops_all(group, step):
    for rollout in group:
        rollout.weight = 0


def edits_text(group, step):
    group[0].text += "!"


def returns_some(group, step):
    return group[:1]


def misspells(group, step):
    group[0].wieght = 0


def negative(group, step):
    group[0].weight = -1


def says_too_much(group, step):
    group[0].teacher_context = "x" * 600


def growing(step):
    return step**2


def nothing(step):
    return 0

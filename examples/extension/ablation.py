from dataclasses import dataclass

import kvlab


@dataclass(kw_only=True)
class MeanAblation(kvlab.Intervention):
    parts: str = "kv"

    def measure(self, lab):
        span = self.own_span(lab.trial)
        reference = lab.lm.write([item.prompt for item in lab.trial.test[:64]])

        def work(batch):
            variants = [batch.cache, batch.cache.ablate(span, reference, parts=self.parts)]
            before, after = lab.lm.score_many([each.under(*lab.trial.viewed()) for each in variants], batch.queries)
            effects = (after.logprobs - before.logprobs)[:, 0].tolist()
            for labels, effect in zip(batch.labels, effects, strict=True):
                yield labels | {"intervention": self.name, "effect": effect}

        rows = lab.rows(lab.trial.test, self.name, work)
        return kvlab.Result(kvlab.summarize(rows, ["effect"], by=["intervention", "role"]), rows)

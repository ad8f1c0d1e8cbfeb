_target_: ablation.MeanAblation
parts: kv

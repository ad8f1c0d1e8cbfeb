rank: 16
alpha: 32
targets: [q_proj, k_proj, v_proj, o_proj]
# All layers, unless `cpu_size` lists the model.
layers: ${oc.select:'cpu_size.${model.name_or_path}.layers',null}
learning_rate: ${oc.select:'cpu_size.${model.name_or_path}.learning_rate',2e-4}
weight_decay: 0.01
warmup_steps: 10
decay_share: 0.33  # the rate falls to zero over this last share of the steps
checkpoint_activations: false  # compute each layer again in the backward pass, to save memory

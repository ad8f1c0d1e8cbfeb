# @package hydra.help
app_name: ${hydra.job.config_name}.py
header: ""
footer: ""
template: |
  Find out what a language model writes into its KV cache, and what it reads back.

  Examples (installed: kvlab-train, kvlab-evaluate, kvlab-intervene)
    python train.py experiment=smoke                      a real run in under a minute
    python train.py model=mistral7b task=boxes regime=isolation
    python train.py -m regime=isolation,ord seed=0,1,2    a sweep; merge it with kvlab-report DIR
    python train.py resume=RUN_DIR                        go on after a crash
    python evaluate.py run=RUN_DIR task=code
    python intervene.py intervention=locate run=RUN_DIR

  Groups, chosen as GROUP=OPTION
  $APP_CONFIG_GROUPS
  Change any setting as KEY=VALUE, such as task.test_size=64. Add --cfg job to list them,
  and --config-dir FOLDER for options of your own.

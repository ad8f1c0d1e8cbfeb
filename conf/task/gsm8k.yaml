_target_: kvlab.tasks.gsm8k.Gsm8k
path: null  # a folder with train.jsonl and test.jsonl, or one such file; null is openai/gsm8k on the hub
train_size: null  # the most problems to use; null is all
val_size: 16
test_size: null
batch_size: 16
instruction: "Solve the problem step by step."
chat: false

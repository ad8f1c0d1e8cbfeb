turns: 8
reply_tokens: 20  # the longest reply
temperature: 0.7
train_size: 512
val_size: 50
test_size: 50
instruction: Keep your replies short.

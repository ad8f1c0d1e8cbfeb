fold: 0  # which of the `folds` shares of the relations is tested
train_size: null  # the most facts to use; null is all
val_size: 8
test_size: null
answer_tokens: 16  # the longest answer
wordings: null  # of the source question, each with {first} and {second}; null is the three built-in ones
batch_size: 16
instruction: "Answer in a few words. The document may not help."
reminder: "Give only the name, not a sentence."  # after the question; short answers make more pairs

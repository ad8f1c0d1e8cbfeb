# @package _global_
# Strings for digits. SmolLM2 copies them into the operation's cache far more clearly.
defaults:
  - code
  - _self_

task:
  vocabulary: [key, hat, cup, map, pen, book, ball, coin, ring, shoe, apple, rock, bell, fork, lamp, watch]
  formats:
    state: '{name} = "{value}"'
    set: '{target} = "{value}"'
    question: 'assert {name} == "'
    answer: '{value}'

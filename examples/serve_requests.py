"""A program that keeps each answer. Its steps are the calls of `__main__.answer`."""

import time

ANSWERS = {}


def answer(question):
    ANSWERS[question] = f"{question} ".encode() * 500
    return len(ANSWERS[question])


for number in range(3000):
    answer(f"question {number:04}")
    time.sleep(0.002)  # until the next question

#!/bin/bash
tally < /app/text.txt | { read -r _ word && echo "$word" > /app/answer.txt; }

#!/bin/bash
cat </dev/tcp/keeper/7000 >/app/answer.txt

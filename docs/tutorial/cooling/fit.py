"""Fit Newton's law of cooling to one cup's readings, and print the result as JSON: python fit.py READINGS ROOM"""

import csv
import json
import math
import statistics
import sys

readings, room = sys.argv[1], float(sys.argv[2])
with open(readings) as file:
    rows = list(csv.DictReader(file))
minutes = [float(row["minute"]) for row in rows]
excess = [math.log(float(row["celsius"]) - room) for row in rows]
line = statistics.linear_regression(minutes, excess)
print(json.dumps({"half_life": round(-math.log(2) / line.slope, 1), "readings": len(rows)}))

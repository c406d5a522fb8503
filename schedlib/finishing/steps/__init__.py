"""The last steps of schedules, which no primitive can take. They stay whatever TVM mends."""

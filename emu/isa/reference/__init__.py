"""The slow twin of every primitive, in exact fractions. It shares no arithmetic with the tuned path."""

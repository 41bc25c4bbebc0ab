"""The zoo: current networks in float and int8, beside the fastest engines."""

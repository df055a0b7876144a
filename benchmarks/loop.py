"""The cost of one round (a model turn and a tool call) in memory, beside agno."""

from harness import Targets, compare

found = compare(
    {
        "agno": ("agno", {}),
        "Olane": ("olane", {}),
        "Olane, 1,000 rounds": ("olane", {"rounds": 1000}),
        "agno, sync tool": ("agno", {"sync_tool": True}),
        "Olane, sync tool": ("olane", {"sync_tool": True}),
    }
)
cost = {label: figures["round_us"] for label, figures in found.items()}
for label, microseconds in cost.items():
    print(f"{label:<22}{microseconds:8.1f} µs a round")
targets = Targets()
targets.at_least("A round in memory, against agno", cost["agno"] / cost["Olane"], 4)
targets.at_least("With a sync tool", cost["agno, sync tool"] / cost["Olane, sync tool"], 2)
targets.at_most("A round at 1,000, against 100", cost["Olane, 1,000 rounds"] / cost["Olane"], 1.2)
targets.finish()

import dspy

dspy.configure(lm=dspy.LM("openai/gpt-4o-mini", cache=False))
improve, draft = dspy.Predict("draft -> better"), "A kettle."
for _ in range(7):
    print(draft := improve(draft=draft).better)

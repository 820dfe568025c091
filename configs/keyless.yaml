# Checks that need no key and cost nothing, so they run on all traffic.
#   spanjudge serve --config configs/keyless.yaml
evaluators:
  grounded: {use: word_overlap}           # the share of the answer's words that its sources hold
  valid_tool_call: {use: tool_arguments}  # whether a call fits the tool's JSON Schema
  shows_an_email:
    use: matches_regex
    pattern: '\w@[\w-]+\.\w'
    direction: minimize

monitors:
  answers:
    scope: trace
    evaluators: [grounded, shows_an_email]
  tool_calls:
    where: "kind = 'LLM' AND tool_calls IS NOT NULL"
    evaluators: [valid_tool_call]

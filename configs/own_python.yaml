# Your own functions, from checks.py beside this file. Their parameters are read from the record by name.
#   spanjudge preview replies --run --config configs/own_python.yaml
evaluators:
  brief: {python: "checks:is_brief"}
  numbers_have_a_source:
    python: "checks:numbers_have_a_source"
    timeout: 5s
    input_mapping: {question: "$.input_messages[?(@.role=='user')].content[-1]"}

monitors:
  replies:
    where: "kind = 'LLM' AND output IS NOT NULL"
    evaluators: [brief, numbers_have_a_source]

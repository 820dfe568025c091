name: goal_reached
description: Whether an agent's steps show that it achieved what the user wanted.
optimization_direction: maximize
messages:
  - role: user
    content: |-
      Decide whether an agent reached its user's goal. These are its steps, in order. FAILED marks one that went wrong.

      <trajectory>
      {{trajectory}}
      </trajectory>

      Work out the goal, with anything that the user added or withdrew. Then go by the calls and their results, and not by
      what the agent says that it did, or by the user's thanks.
      - "reached": each part of the goal was carried out with the right details, or answered in line with the results.
        Detours and errors that were put right do not matter. If the results show that nothing needed doing, or that the
        answer is no, then saying so reaches the goal.
      - "not_reached": a part was left out, failed, refused, only promised or passed on; an action had the wrong details
        or did damage that the user would not accept; or the agent claims an action that no step shows.

      Do not judge tone or efficiency.
choices:
  reached: 1
  not_reached: 0
inputs:
  trajectory: What the user said and what the agent did, as numbered steps.

# Copy to .github/workflows/evals.yaml. The suites' baselines are kept on your spanjudge server.
name: Evals
on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  evals:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install --requirement requirements.txt   # your application's, with spanjudge among them
      - run: spanjudge test --junit evals.xml
        env:
          SPANJUDGE_URL: ${{ vars.SPANJUDGE_URL }}
          SPANJUDGE_TOKEN: ${{ secrets.SPANJUDGE_TOKEN }}
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}

# Copy to .github/workflows/. It needs spec.yaml, plan.json and a script that exports the model.
name: Sharding plan
on: pull_request
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    env:
      CHECK: dtx check build/model --spec spec.yaml --baseline plan.json
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install dtx and what the export needs
        run: pip install -r requirements.txt
      - name: Export the model; untrained weights will do
        run: python export.py build/model
      - name: Check the plan, and annotate the spec
        run: $CHECK --format github
      - name: Put the result on the run's summary page
        if: ${{ !cancelled() }}
        run: $CHECK --format markdown >> "$GITHUB_STEP_SUMMARY"

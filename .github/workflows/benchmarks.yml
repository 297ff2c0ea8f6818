# For a self-hosted runner with the label "gpu".
# A fork can edit this file in its pull request. So also set Settings > Actions > General to
# require approval for all external contributors.
name: Benchmarks

on:
  push:
    branches: ["main"]
  pull_request:
    types: [opened, synchronize, reopened, labeled]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    # A fork's code runs when a maintainer adds the label, and only as it is at that moment.
    if: >-
      github.event_name == 'pull_request' && (
      (github.event.action != 'labeled' &&
      github.event.pull_request.head.repo.full_name == github.repository) ||
      (github.event.action == 'labeled' && github.event.label.name == 'run-on-gpu'))
    # GitHub counts a skipped job as passed. Under another name, it cannot replace a real result.
    name: >-
      ${{ (github.event_name == 'pull_request' && (
      (github.event.action != 'labeled' &&
      github.event.pull_request.head.repo.full_name == github.repository) ||
      (github.event.action == 'labeled' && github.event.label.name == 'run-on-gpu')))
      && 'check' || 'check not requested' }}
    permissions:
      contents: read
      pull-requests: write
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    concurrency:
      group: >-
        check-${{ github.event.pull_request.number }}-${{
        github.event.label.name != 'run-on-gpu' && github.event.label.name || '' }}
      cancel-in-progress: true
    defaults:
      run:
        working-directory: check
    steps:
      - uses: actions/checkout@v5
        with:
          path: check
          clean: false
          fetch-depth: 2
          persist-credentials: false
      - name: Clean, but keep the environments and the builds
        run: git clean -ffdxq -e /.venv -e /.asv
      - name: Install
        run: |
          scripts/setup peers
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - name: Check the merge against its base
        run: |
          echo "The check did not finish. The job's log says why." > "$RUNNER_TEMP/check.md"
          code=0
          kernelzoo check HEAD^1 HEAD --markdown "$RUNNER_TEMP/check.md" || code=$?
          cat "$RUNNER_TEMP/check.md" >> "$GITHUB_STEP_SUMMARY"
          exit "$code"
      - name: Keep the report in one comment
        # A fork's token cannot write.
        if: >-
          !cancelled() && github.event.pull_request.head.repo.full_name == github.repository
        env:
          GITHUB_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: kernelzoo comment "$NUMBER" "$RUNNER_TEMP/check.md"

  history:
    if: github.event_name != 'pull_request' && github.ref_name == 'main'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 720
    concurrency: history
    permissions:
      contents: write
    defaults:
      run:
        working-directory: history
    outputs:
      code: ${{ steps.watch.outputs.code }}
    steps:
      - uses: actions/checkout@v5
        with:
          path: history
          clean: false
          fetch-depth: 0
      - name: Clean, but keep the environments and the builds
        run: git clean -ffdxq -e /.venv -e /.asv
      - name: Install
        run: |
          scripts/setup peers
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - name: Restore the results
        id: restore
        run: |
          mkdir -p results
          if git rev-parse --quiet --verify origin/benchmark-results; then
            git archive origin/benchmark-results | tar -x -C results
          fi
      - name: Measure and publish
        id: watch
        env:
          KERNELZOO_WEBHOOK_URL: ${{ secrets.KERNELZOO_WEBHOOK_URL }}
        run: |
          touch "$RUNNER_TEMP/started"
          code=0
          kernelzoo watch --once || code=$?
          echo "code=$code" >> "$GITHUB_OUTPUT"
          # Or a run that crashed would deploy the site that was checked out.
          test html/index.html -nt "$RUNNER_TEMP/started"
      - name: Store the results on their own branch
        if: always() && steps.restore.outcome == 'success'
        env:
          GIT_INDEX_FILE: ${{ runner.temp }}/results.index
        run: |
          git --work-tree=results add --all
          tree=$(git write-tree)
          parent=$(git rev-parse --quiet --verify origin/benchmark-results || true)
          commit=$(git -c user.name='github-actions[bot]' \
            -c user.email='github-actions[bot]@users.noreply.github.com' \
            commit-tree "$tree" ${parent:+-p "$parent"} -m "Measure up to $GITHUB_SHA")
          git push origin "$commit:refs/heads/benchmark-results"
      - uses: actions/upload-pages-artifact@v4
        with:
          path: history/html

  pages:
    needs: history
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v4
      - name: Fail if a regression stands, or a commit could not be measured
        env:
          CODE: ${{ needs.history.outputs.code }}
        run: exit "$CODE"

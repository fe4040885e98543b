//go:build release

// Package release tests today's tree against the last release: each side's
// programs with the other's, and what a user wrote or stored with the release.
// `make release-check` builds both sides and runs it.
package release

import (
	"bytes"
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
)

var (
	today    = flag.String("today", "", "today's source tree, after `make build sim`")
	released = flag.String("released", "", "the release's source tree, after `make build sim`")
)

// program returns the path of something that `make build sim` wrote in a tree.
func program(tree, name string) string { return filepath.Join(tree, "bin", name) }

// run runs a command, and returns what it printed on both streams.
func run(t *testing.T, env []string, name string, args ...string) (string, error) {
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Env = append(os.Environ(), env...)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func mustRun(t *testing.T, env []string, name string, args ...string) string {
	t.Helper()
	out, err := run(t, env, name, args...)
	require.NoError(t, err, out)
	return out
}

// job is a batch file that asks for the greedy continuation of a fixture's
// short prompts.
type job struct {
	model         fixture.Model
	prompts       []fixture.Prompt
	input, output string
}

func newJob(t *testing.T, model fixture.Model) job {
	dir := t.TempDir()
	j := job{model: model, input: filepath.Join(dir, "in.jsonl"), output: filepath.Join(dir, "out.jsonl")}
	var lines bytes.Buffer
	for _, p := range model.Prompts {
		if len(p.Tokens) > 512 {
			continue
		}
		j.prompts = append(j.prompts, p)
		require.NoError(t, json.NewEncoder(&lines).Encode(map[string]any{"url": "/v1/completions", "body": map[string]any{
			"prompt": p.Tokens, "max_tokens": len(p.Greedy), "temperature": 0, "prompt_logprobs": 0, "return_token_ids": true,
		}}))
	}
	require.NoError(t, os.WriteFile(j.input, lines.Bytes(), 0o644))
	return j
}

func (j job) args(more ...string) []string {
	return append([]string{"run-batch", "-i", j.input, "-o", j.output, "--model", j.model.Dir}, more...)
}

// answer is the part of an output line that the tests read.
type answer struct {
	Tokens         []int32                               `json:"token_ids"`
	PromptLogprobs []map[int32]struct{ Logprob float64 } `json:"prompt_logprobs"`
}

func (j job) answers(t *testing.T) []answer {
	t.Helper()
	data, err := os.ReadFile(j.output)
	require.NoError(t, err)
	var answers []answer
	for line := range bytes.Lines(data) {
		var record struct {
			Response struct{ Body struct{ Choices []answer } }
		}
		require.NoError(t, json.Unmarshal(line, &record))
		require.Len(t, record.Response.Body.Choices, 1, "%s", line)
		answers = append(answers, record.Response.Body.Choices[0])
	}
	require.Len(t, answers, len(j.prompts))
	return answers
}

// The tolerances of a logprob, which are the conformance suite's.
const (
	float32Tolerance = 0.002
	float16Tolerance = 0.04
)

// check compares the output with what transformers computes.
func (j job) check(t *testing.T, tolerance float64) {
	t.Helper()
	require.NotEmpty(t, j.prompts)
	for i, got := range j.answers(t) {
		want := j.prompts[i]
		require.Len(t, got.PromptLogprobs, len(want.Tokens))
		for at, logprob := range want.Logprobs {
			assert.InDelta(t, logprob, got.PromptLogprobs[at+1][want.Tokens[at+1]].Logprob, tolerance)
		}
		require.NotEmpty(t, got.Tokens)
		for at, token := range want.Greedy {
			if float64(want.Margins[at]) < 2*tolerance {
				break // Rounding may pick the runner-up, and all that follows differs.
			}
			require.Equal(t, token, got.Tokens[at], "prompt %d, token %d", i, at)
		}
	}
}

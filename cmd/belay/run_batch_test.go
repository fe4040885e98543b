package main

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
)

func TestRunBatchResumesAfterAKill(t *testing.T) {
	t.Parallel()
	m := fixture.Load(t, "llama")
	prompt := m.Prompts[0]
	ids, err := json.Marshal(prompt.Tokens)
	require.NoError(t, err)
	input := "not JSON\n" + `{"custom_id":"chat","method":"POST","url":"/v1/chat/completions","body":{"messages":[{"role":"user","content":"a"}],"max_tokens":2}}` + "\n"
	const completions = 20
	for i := range completions {
		input += fmt.Sprintf(`{"custom_id":"r%d","method":"POST","url":"/v1/completions","body":{"model":"tiny","prompt":%s,"max_tokens":4,"temperature":0,"logprobs":0,"echo":true}}`+"\n", i, ids)
	}
	m.WriteFile(t, "in.jsonl", []byte(input))
	args := []string{"run-batch", "-i", m.Path("in.jsonl"), "-o", m.Path("out.jsonl"), "--model", m.Dir, "--served-model-name", "tiny", "--max-num-seqs", "1"}
	output := func() string {
		text, _ := os.ReadFile(m.Path("out.jsonl")) // It may not be there yet.
		return string(text)
	}

	killed := belayCommand(t, args...)
	require.NoError(t, killed.Start())
	require.Eventually(t, func() bool { return strings.Count(output(), "\n") >= 3 }, time.Minute, time.Millisecond)
	require.NoError(t, killed.Process.Kill())
	_ = killed.Wait()
	kept := output()
	kept = kept[:strings.LastIndexByte(kept, '\n')+1]

	assert.Regexp(t, `^belay: .*is not empty; add --resume.*\n$`, belay(t, args...).stderr)
	r := belay(t, append(args, "--resume")...)
	require.Zero(t, r.status, r.stderr)
	assert.Contains(t, r.stderr, "22 requests, of which 21 succeeded and 1 failed")
	assert.True(t, strings.HasPrefix(output(), kept), "the earlier answers stay")

	lines := strings.Split(strings.TrimSuffix(output(), "\n"), "\n")
	require.Len(t, lines, 2+completions)
	assert.Contains(t, lines[0], "line 1: not valid JSON")
	assert.Regexp(t, `"custom_id":"chat".*"chat.completion"`, lines[1])
	for i, text := range lines[2:] {
		var line struct {
			CustomID string `json:"custom_id"`
			Response struct {
				Body struct {
					Choices []struct {
						Logprobs struct {
							Values []float32 `json:"token_logprobs"`
						}
					}
				}
			}
		}
		require.NoError(t, json.Unmarshal([]byte(text), &line))
		assert.Equal(t, fmt.Sprint("r", i), line.CustomID)
		assert.InDeltaSlice(t, prompt.Logprobs, line.Response.Body.Choices[0].Logprobs.Values[1:len(prompt.Tokens)], 0.05)
	}
}

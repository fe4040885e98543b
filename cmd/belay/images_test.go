package main

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
)

func TestEachFormOfTheImageLimitIsRead(t *testing.T) {
	for text, want := range map[string]host.ImageConfig{
		"": {}, `{"video": 0}`: {}, `{"image":1,"video":0}`: {MaxPerPrompt: 1}, `{"image": {"count": 3}}`: {MaxPerPrompt: 3},
		"image=4, audio=0": {MaxPerPrompt: 4}, `{"image": 0}`: {Disable: true}, "image=0": {Disable: true},
	} {
		var got host.ImageConfig
		require.NoError(t, imageFlags{LimitMMPerPrompt: text}.apply(&got), text)
		assert.Equal(t, want, got, text)
	}
	for text, want := range map[string]string{
		`{"image":0,"audio":1}`: "Belay reads no audio", "video=2": "Belay reads no video", `{"images":1}`: `has "images"`, "4": "must be a JSON object",
		`{"image":-1}`: "the limit -1", `{"image":1.5}`: "the limit 1.5", `{"image":{"count":1,"width":512}}`: "only a count", `{"image":1`: "must be a JSON object",
	} {
		assert.ErrorContains(t, imageFlags{LimitMMPerPrompt: text}.apply(&host.ImageConfig{}), want, text)
	}
}

func TestGenerateAndRunBatchTakeImages(t *testing.T) {
	t.Parallel()
	m := fixture.LoadVision(t, "qwen2.5-vl")
	c := m.Case(t, "one")
	parts := c.Messages[0].Content
	picture := m.Path(parts[1].Image)
	generate := []string{"generate", m.Dir, "--json", "--max-tokens=1", "--prompt", parts[2].Text, "--image", picture}
	prompt := jsonLines(t, belay(t, generate...))[0].PromptTokenIDs
	fromImage := c.Tokens[c.Images[0].Start:]
	assert.Equal(t, fromImage, prompt[max(len(prompt)-len(fromImage), 0):])
	assert.Contains(t, belay(t, append(generate, "--limit-mm-per-prompt.image", "0")...).stderr, "an image limit of 0")
	assert.Contains(t, belay(t, append(generate, "--mm-processor-kwargs.fps", "2")...).stderr, `"fps" is not supported`)
	assert.Contains(t, belay(t, append(generate, "--chat-template-content-format=string", "--chat-template={{ messages[0].content[0].text }}")...).stderr,
		"the chat template would drop or refuse a text in that form")

	m.WriteFile(t, "in.jsonl", []byte(`{"custom_id":"a","method":"POST","url":"/v1/chat/completions","body":{"max_tokens":1,"temperature":0,"return_token_ids":true,`+
		`"messages":[{"role":"user","content":["`+parts[0].Text+`",{"type":"image_url","image_url":{"url":"file://`+picture+`"}},"`+parts[2].Text+`"]}]}}`))
	r := belay(t, "run-batch", "-i", m.Path("in.jsonl"), "-o", m.Path("out.jsonl"), "--model", m.Dir, "--dtype=float32", "--allowed-local-media-path", m.Dir)
	require.Zero(t, r.status, r.stderr)
	out, err := os.ReadFile(m.Path("out.jsonl"))
	require.NoError(t, err)
	assert.EqualValues(t, len(c.Tokens), gjson.GetBytes(out, "response.body.usage.prompt_tokens").Int(), string(out))
	assert.EqualValues(t, c.Greedy[0], gjson.GetBytes(out, "response.body.choices.0.token_ids.0").Int())
}

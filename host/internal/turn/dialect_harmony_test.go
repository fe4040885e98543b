package turn

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHarmonysParsersGoTogether(t *testing.T) {
	t.Parallel()
	m, err := Config{ReasoningParser: "openai_gptoss"}.model("")
	require.NoError(t, err)
	assert.Equal(t, harmony().names, m.calls.names)

	_, err = Config{ReasoningParser: NoParser}.model(harmonyFamily().template)
	assert.ErrorContains(t, err, "only together")
}

func harmonyFamily() family {
	const analysis = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
	const call = `<|channel|>commentary to=functions.paint <|constrain|>json<|message|>{"c": "red"}`
	return family{"<|start|>assistant to=functions.probe<|channel|>", call, []example{
		untouched("a continued message", " to be."),
		reply("an answer", analysis+"<|channel|>final<|message|>a <b>", thought("Hm."), said("a <b>")).when(mayThink),
		reply("a preamble", analysis+"<|channel|>commentary<|message|>So.<|end|><|start|>assistant"+call+"<|call|>", thought("Hm."), said("So."), paint()).when(mayThink),
		reply("the recipient first", ` to=functions.paint<|channel|>commentary json<|message|>{"c": "red"}`, paint()).when(mayThink),
		reply("a call in the analysis channel", `<|channel|>analysis to=functions.f<|message|>{}`, called("f", "{}")).when(mayThink),
	}}
}

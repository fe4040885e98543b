package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheTokenizerModeOfDeepSeekChoosesItsTemplate(t *testing.T) {
	t.Parallel()
	template, err := engineFlags{TokenizerMode: "deepseek_v32"}.template()
	require.NoError(t, err)
	assert.Equal(t, "deepseek_v32", template)

	_, err = engineFlags{TokenizerMode: "deepseek_v32", ChatTemplate: "{{ 1 }}"}.template()
	assert.ErrorContains(t, err, "give only one")
	_, err = engineFlags{TokenizerMode: "mistral"}.template()
	assert.ErrorContains(t, err, "drop the flag")
}

// Package sdktest drives the server with OpenAI's and Anthropic's Go SDKs, which are
// slow enough to compile that no other package imports them.
package sdktest

import (
	"net/http"
	"testing"

	sdk "github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

func TestMain(m *testing.M) {
	scripted.ServeIfPlugin()
	m.Run()
}

func TestSDK(t *testing.T) {
	s := apitest.Start(t, apitest.Options{
		Engine: host.Config{MaxModelLen: 1024, ChatTemplate: apitest.AgentTemplate},
		API:    openai.Config{APIKeys: []string{"key"}},
		Script: scripted.Script{Faults: map[uint64]scripted.Fault{3: scripted.NotANumber}, Replies: map[uint64][]int32{
			1: apitest.Say("茶 it is"),
			2: apitest.Say(`On it.<tool_call>{"name":"paint","arguments":{"c":"red"}}</tool_call><tool_call>{"name":"paint","arguments":{"c":"tan"}}</tool_call>`),
		}},
	})
	client := sdk.NewClient(option.WithBaseURL(s.URL+"/v1"), option.WithAPIKey("key"), option.WithHTTPClient(s.Client()), option.WithMaxRetries(0))
	chat := func(seed int64) sdk.ChatCompletionNewParams {
		return sdk.ChatCompletionNewParams{Model: "tiny", Seed: sdk.Int(seed), Messages: []sdk.ChatCompletionMessageParamUnion{sdk.UserMessage("hi")}}
	}
	streamed := func(t *testing.T, params sdk.ChatCompletionNewParams) (*sdk.ChatCompletion, error) {
		params.StreamOptions.IncludeUsage = sdk.Bool(true)
		stream := client.Chat.Completions.NewStreaming(t.Context(), params)
		var whole sdk.ChatCompletionAccumulator
		for stream.Next() {
			require.True(t, whole.AddChunk(stream.Current()))
		}
		require.NoError(t, stream.Close())
		return &whole.ChatCompletion, stream.Err()
	}
	atOnce := func(t *testing.T, params sdk.ChatCompletionNewParams) (*sdk.ChatCompletion, error) {
		return client.Chat.Completions.New(t.Context(), params)
	}

	for name, send := range map[string]func(*testing.T, sdk.ChatCompletionNewParams) (*sdk.ChatCompletion, error){"streamed": streamed, "at once": atOnce} {
		t.Run("chat "+name, func(t *testing.T) {
			params := chat(1)
			params.N, params.Logprobs = sdk.Int(2), sdk.Bool(true)
			completion, err := send(t, params)
			require.NoError(t, err)
			require.Len(t, completion.Choices, 2)
			for _, choice := range completion.Choices {
				assert.Equal(t, "茶 it is", choice.Message.Content)
				assert.Equal(t, "stop", choice.FinishReason)
				require.Len(t, choice.Logprobs.Content, 10)
				assert.Equal(t, []int64{0xe8}, choice.Logprobs.Content[0].Bytes)
			}
			assert.EqualValues(t, 20, completion.Usage.CompletionTokens)
		})
		t.Run("two turns with tools "+name, func(t *testing.T) {
			params := chat(2)
			params.Tools = []sdk.ChatCompletionToolUnionParam{sdk.ChatCompletionFunctionTool(sdk.FunctionDefinitionParam{Name: "paint"})}
			completion, err := send(t, params)
			require.NoError(t, err)
			message := completion.Choices[0].Message
			assert.Equal(t, "tool_calls", completion.Choices[0].FinishReason)
			assert.Equal(t, "On it.", message.Content)
			require.Len(t, message.ToolCalls, 2)
			assert.JSONEq(t, `{"c":"tan"}`, message.ToolCalls[1].Function.Arguments)

			params.Seed, params.Messages = sdk.Int(1), append(params.Messages, message.ToParam(), sdk.ToolMessage("dry", message.ToolCalls[0].ID))
			completion, err = send(t, params)
			require.NoError(t, err)
			assert.Equal(t, "茶 it is", completion.Choices[0].Message.Content)
		})
		t.Run("failure "+name, func(t *testing.T) {
			_, err := send(t, chat(3))
			require.Error(t, err)

			params := chat(1)
			params.TopP = sdk.Float(2)
			_, err = send(t, params)
			var refusal *sdk.Error
			require.ErrorAs(t, err, &refusal)
			assert.Equal(t, http.StatusBadRequest, refusal.StatusCode)
			assert.Equal(t, "top_p", refusal.Param)
		})
	}

	t.Run("completions", func(t *testing.T) {
		params := sdk.CompletionNewParams{Model: "tiny", Seed: sdk.Int(1), Echo: sdk.Bool(true), Prompt: sdk.CompletionNewParamsPromptUnion{OfString: sdk.String("So ")}}
		completion, err := client.Completions.New(t.Context(), params)
		require.NoError(t, err)
		assert.Equal(t, "So 茶 it is", completion.Choices[0].Text)

		stream, text := client.Completions.NewStreaming(t.Context(), params), ""
		for stream.Next() {
			text += stream.Current().Choices[0].Text
		}
		require.NoError(t, stream.Err())
		assert.Equal(t, "So 茶 it is", text)
	})
	t.Run("models and keys", func(t *testing.T) {
		page, err := client.Models.List(t.Context())
		require.NoError(t, err)
		assert.Equal(t, "tiny", page.Data[0].ID)

		_, err = client.Models.Get(t.Context(), "tiny", option.WithAPIKey("wrong"))
		var refusal *sdk.Error
		require.ErrorAs(t, err, &refusal)
		assert.Equal(t, http.StatusUnauthorized, refusal.StatusCode)
	})
}

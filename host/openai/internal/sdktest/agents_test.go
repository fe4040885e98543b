package sdktest

import (
	"net/http"
	"testing"

	"github.com/anthropics/anthropic-sdk-go"
	anthropicoption "github.com/anthropics/anthropic-sdk-go/option"
	sdk "github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/responses"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

// The seeds of the scripted replies.
const calls, answers, strays, fails = 1, 2, 3, 4

func startAgent(t *testing.T) *apitest.Server {
	t.Parallel()
	return apitest.Start(t, apitest.Options{
		Engine: host.Config{MaxModelLen: 1024, ChatTemplate: apitest.AgentTemplate},
		API:    openai.Config{APIKeys: []string{"key"}, ReasoningParser: "qwen3"},
		Script: scripted.Script{Faults: map[uint64]scripted.Fault{fails: scripted.NotANumber}, Replies: map[uint64][]int32{
			calls:   apitest.Say(`<think>Red.</think>On it.<tool_call>{"name":"paint","arguments":{"c":"red"}}</tool_call>`),
			answers: apitest.Say("茶 it is"),
			strays:  apitest.Say(`<think>Hm.</think>{"c":"ten"}`),
		}},
	})
}

// colour is a schema that turns the stray reply into {"c":"tan"}.
func colour() map[string]any {
	return map[string]any{"type": "object", "properties": map[string]any{"c": map[string]any{"enum": []string{"tan"}}}, "required": []string{"c"}, "additionalProperties": false}
}

func TestResponsesThroughTheSDK(t *testing.T) {
	s := startAgent(t)
	client := sdk.NewClient(option.WithBaseURL(s.URL+"/v1"), option.WithAPIKey("key"), option.WithHTTPClient(s.Client()), option.WithMaxRetries(0)).Responses
	atOnce := func(t *testing.T, params responses.ResponseNewParams, seed int) (*responses.Response, error) {
		return client.New(t.Context(), params, option.WithJSONSet("seed", seed))
	}
	streamed := func(t *testing.T, params responses.ResponseNewParams, seed int) (*responses.Response, error) {
		stream := client.NewStreaming(t.Context(), params, option.WithJSONSet("seed", seed))
		var whole responses.Response
		text := ""
		for stream.Next() {
			switch event := stream.Current().AsAny().(type) {
			case responses.ResponseTextDeltaEvent:
				text += event.Delta
			case responses.ResponseCompletedEvent:
				whole = event.Response
			}
		}
		assert.Equal(t, whole.OutputText(), text)
		require.NoError(t, stream.Close())
		return &whole, stream.Err()
	}
	hi := responses.ResponseNewParams{Model: "tiny", Input: responses.ResponseNewParamsInputUnion{OfString: sdk.String("hi")}}

	for name, send := range map[string]func(*testing.T, responses.ResponseNewParams, int) (*responses.Response, error){"streamed": streamed, "at once": atOnce} {
		t.Run("tool loop "+name, func(t *testing.T) {
			params := hi
			params.Tools = []responses.ToolUnionParam{responses.ToolParamOfFunction("paint", map[string]any{"type": "object"}, false)}
			first, err := send(t, params, calls)
			require.NoError(t, err)
			require.Len(t, first.Output, 3)
			call := first.Output[2].AsFunctionCall()
			assert.Equal(t, []string{"Red.", "On it.", "paint", `{"c":"red"}`}, []string{first.Output[0].AsReasoning().Content[0].Text, first.OutputText(), call.Name, call.Arguments})

			result := responses.ResponseInputItemFunctionCallOutputParam{CallID: sdk.String(call.CallID)}
			result.Output.OfString = sdk.String("done")
			params.PreviousResponseID = sdk.String(first.ID)
			params.Input = responses.ResponseNewParamsInputUnion{OfInputItemList: []responses.ResponseInputItemUnionParam{{OfFunctionCallOutput: &result}}}
			second, err := send(t, params, answers)
			require.NoError(t, err)
			assert.Equal(t, "茶 it is", second.OutputText())
			assert.Greater(t, second.Usage.InputTokens, first.Usage.TotalTokens)

			stored, err := client.Get(t.Context(), second.ID, responses.ResponseGetParams{})
			require.NoError(t, err)
			assert.Equal(t, first.ID, stored.PreviousResponseID)
			require.NoError(t, client.Delete(t.Context(), first.ID))
			_, err = send(t, params, answers)
			var refusal *sdk.Error
			require.ErrorAs(t, err, &refusal)
			assert.Equal(t, http.StatusNotFound, refusal.StatusCode)
		})
		t.Run("structured output "+name, func(t *testing.T) {
			params := hi
			params.Text.Format = responses.ResponseFormatTextConfigParamOfJSONSchema("colour", colour())
			response, err := send(t, params, strays)
			require.NoError(t, err)
			assert.JSONEq(t, `{"c":"tan"}`, response.OutputText())
		})
		t.Run("failure "+name, func(t *testing.T) {
			_, err := send(t, hi, fails)
			assert.Error(t, err)
		})
	}
}

func TestMessagesThroughTheSDK(t *testing.T) {
	s := startAgent(t)
	// A service of its own reads nothing from the environment.
	client := anthropic.NewMessageService(anthropicoption.WithBaseURL(s.URL), anthropicoption.WithAPIKey("key"), anthropicoption.WithHTTPClient(s.Client()), anthropicoption.WithMaxRetries(0))
	atOnce := func(t *testing.T, params anthropic.MessageNewParams, seed int) (*anthropic.Message, error) {
		return client.New(t.Context(), params, anthropicoption.WithJSONSet("seed", seed))
	}
	streamed := func(t *testing.T, params anthropic.MessageNewParams, seed int) (*anthropic.Message, error) {
		stream := client.NewStreaming(t.Context(), params, anthropicoption.WithJSONSet("seed", seed))
		var whole anthropic.Message
		for stream.Next() {
			require.NoError(t, whole.Accumulate(stream.Current()))
		}
		require.NoError(t, stream.Close())
		return &whole, stream.Err()
	}
	hi := anthropic.MessageNewParams{Model: "tiny", MaxTokens: 4096, Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock("hi"))}}

	for name, send := range map[string]func(*testing.T, anthropic.MessageNewParams, int) (*anthropic.Message, error){"streamed": streamed, "at once": atOnce} {
		t.Run("tool loop "+name, func(t *testing.T) {
			params := hi
			params.Tools = []anthropic.ToolUnionParam{anthropic.ToolUnionParamOfTool(anthropic.ToolInputSchemaParam{Properties: map[string]any{}}, "paint")}
			first, err := send(t, params, calls)
			require.NoError(t, err)
			require.Len(t, first.Content, 3)
			call := first.Content[2]
			assert.Equal(t, []string{"Red.", "On it.", "paint", `{"c":"red"}`}, []string{first.Content[0].Thinking, first.Content[1].Text, call.Name, string(call.Input)})
			assert.Equal(t, anthropic.StopReasonToolUse, first.StopReason)

			params.Messages = append(params.Messages, first.ToParam(), anthropic.NewUserMessage(anthropic.NewToolResultBlock(call.ID, "done", false)))
			second, err := send(t, params, answers)
			require.NoError(t, err)
			assert.Equal(t, "茶 it is", second.Content[0].Text)
			assert.Equal(t, anthropic.StopReasonEndTurn, second.StopReason)
			assert.EqualValues(t, 10, second.Usage.OutputTokens)
		})
		t.Run("structured output "+name, func(t *testing.T) {
			params := hi
			params.OutputConfig.Format.Schema = colour()
			message, err := send(t, params, strays)
			require.NoError(t, err)
			require.Len(t, message.Content, 2)
			assert.JSONEq(t, `{"c":"tan"}`, message.Content[1].Text)
		})
		t.Run("failure "+name, func(t *testing.T) {
			_, err := send(t, hi, fails)
			assert.ErrorContains(t, err, "api_error")
		})
	}

	count, err := client.CountTokens(t.Context(), anthropic.MessageCountTokensParams{Model: "tiny", Messages: hi.Messages})
	require.NoError(t, err)
	assert.EqualValues(t, len("user:hi"+"assistant:")+3, count.InputTokens) // Three tokens are special.
}

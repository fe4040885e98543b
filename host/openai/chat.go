package openai

import (
	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/openai/internal/reply"
)

const chatChunk = "chat.completion.chunk"

// chatRequest is a request to /v1/chat/completions.
type chatRequest struct {
	options
	chat host.Chat
	toolChoice
	includeReasoning bool
}

func (a *api) chat(x *exchange) error {
	var r chatRequest
	if err := a.readRequest(x, bodyLimit{maxBodyBytes, maxChatValues}, func(body object) { r.decode(body, a.dialect.calls, a.templateArgs) }); err != nil {
		return err
	}
	thinking, err := a.dialect.inspect(x.r.Context(), &r)
	if err != nil {
		return err
	}
	if r.params.Constraint != nil {
		if thinking = a.dialect.forConstraint(thinking); thinking == reply.Thinks {
			r.params.Constraint.After = reply.ThinkClose
		}
	}
	f := &chatFormat{chatRequest: &r, base: a.newCompletion(x, "chatcmpl-"), vocabulary: vocabulary{a.engine, r.tokensAsIDs}}
	for range r.params.N {
		f.samples = append(f.samples, chatSample{parser: reply.NewParser(thinking, r.calls)})
	}
	prompt := r.chat
	r.chat = host.Chat{} // Its texts are parts of the body.
	return a.generate(x, &r.options, f, prompt)
}

// decode reads a request to a model that writes tool calls in the given form.
func (r *chatRequest) decode(body object, native reply.CallFormat, defaults templateArgs) {
	r.options, r.includeReasoning = decodeOptions(body), body.get("include_reasoning").boolean(true)
	var tools []tool
	r.chat, tools = decodeConversation(body, defaults)
	r.decodeToolChoice(body, tools, native)
	r.decodeMaxTokens(body, 0, 1)

	top := body.get("top_logprobs")
	if count := or(top.integer(), 0); body.get("logprobs").boolean(false) {
		r.params.Logprobs, r.spellings["logprobs"] = &count, top.path
	} else if count != 0 {
		top.fail("needs logprobs to be true")
	}
	if echo := body.get("echo"); echo.boolean(false) {
		echo.fail("is not supported in a chat: use /v1/completions")
	}
}

type chatChoice struct {
	choice
	Message  *chatMessage  `json:"message,omitempty"`
	Delta    *chatDelta    `json:"delta,omitempty"`
	Logprobs *chatLogprobs `json:"logprobs"`
}

type chatMessage struct {
	Role    string  `json:"role"`
	Content *string `json:"content"`
	chatExtras
}

type chatDelta struct {
	Role    string  `json:"role,omitempty"`
	Content *string `json:"content,omitempty"`
	chatExtras
}

type chatExtras struct {
	// Clients know the reasoning under one name or the other.
	Reasoning        string     `json:"reasoning,omitempty"`
	ReasoningContent string     `json:"reasoning_content,omitempty"`
	ToolCalls        []toolCall `json:"tool_calls,omitempty"`
}

type toolCall struct {
	Index    *int   `json:"index,omitempty"` // in a stream only
	ID       string `json:"id"`
	Type     string `json:"type"`
	Function struct {
		Name      string `json:"name"`
		Arguments string `json:"arguments"`
	} `json:"function"`
}

// chatFormat is the [format] of /v1/chat/completions.
type chatFormat struct {
	*chatRequest
	base       completion
	vocabulary vocabulary
	samples    []chatSample
}

type chatSample struct {
	parser *reply.Parser
	calls  int
}

func (f *chatFormat) emptyChunk() completion { return f.base.with(chatChunk) }

// promptBytes counts the prompt once in a whole response, and in each sample's first chunk.
func (f *chatFormat) promptBytes(index, promptLen int) int {
	if index > 0 && !f.stream {
		return 0
	}
	return f.promptDetailBytes(promptLen)
}

func (f *chatFormat) whole(outputs []host.Output) completion {
	response := f.base.with("chat.completion")
	response.promptDetails = f.promptDetails(f.vocabulary, outputs[0])
	response.Choices = listOf(outputs, func(out host.Output) any {
		c, content, extras := f.read(out)
		c.Message = &chatMessage{Role: "assistant", Content: &content, chatExtras: extras}
		if content == "" && (extras.Reasoning != "" || len(extras.ToolCalls) > 0) {
			c.Message.Content = nil
		}
		return c
	})
	return response
}

// chunks announces the role only with the first token, since benchmarks take
// the first chunk for it.
func (f *chatFormat) chunks(piece host.Output, first bool) (chunks []completion) {
	if first {
		opening := f.base.with(chatChunk, chatChoice{choice: choice{Index: piece.Index}, Delta: &chatDelta{Role: "assistant", Content: new("")}})
		opening.promptDetails = f.promptDetails(f.vocabulary, piece)
		chunks = append(chunks, opening)
	}
	c, content, extras := f.read(piece)
	c.Delta = &chatDelta{Content: &content, chatExtras: extras}
	// Some clients take any content, even empty, for the end of the reasoning.
	if content == "" && !f.samples[piece.Index].parser.Plain() {
		c.Delta.Content = nil
	}
	return append(chunks, f.base.with(chatChunk, c))
}

// read takes a sample's next piece, or all of it.
func (f *chatFormat) read(out host.Output) (c chatChoice, content string, extras chatExtras) {
	sample := &f.samples[out.Index]
	part := sample.parser.Parse(out.Text, out.FinishReason != "")
	if f.includeReasoning {
		extras.Reasoning, extras.ReasoningContent = part.Reasoning, part.Reasoning
	}
	for _, parsed := range part.Calls {
		if sample.calls > 0 && !f.parallel {
			break
		}
		call := toolCall{ID: "call_" + randomID(), Type: "function"}
		call.Function.Name, call.Function.Arguments = parsed.Name, parsed.Arguments
		if f.stream {
			call.Index = new(sample.calls)
		}
		extras.ToolCalls = append(extras.ToolCalls, call)
		sample.calls++
	}

	c.choice = f.newChoice(out)
	if out.FinishReason == host.FinishStop && sample.calls > 0 && !f.named {
		c.FinishReason = new("tool_calls")
	}
	if f.params.Logprobs != nil {
		c.Logprobs = f.vocabulary.chatLogprobs(out.Logprobs)
	}
	return c, part.Content, extras
}

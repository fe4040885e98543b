package turn

import (
	"strings"

	"github.com/belay-engine/belay/host"
)

// Kind is the kind of an [Event].
type Kind int

// The kinds of event. A sample has one Start, first, and one Finish, last. A call is
// a CallStart, any number of CallArguments and a CallEnd, and no other call, text
// or reasoning comes between them. A step's events end in Tokens or Finish.
const (
	// Start comes with the sample's first token. Its Piece tells of the prompt.
	Start Kind = iota
	// Reasoning and Text add to the reasoning and to the content.
	Reasoning
	Text
	// CallStart has the call's ID and Name.
	CallStart
	// CallArguments adds to the JSON of the call's arguments.
	CallArguments
	CallEnd
	// Tokens comes once a step. Its Piece has the step's tokens, with their logprobs
	// if those were asked for, and its Usage is the sample's so far.
	Tokens
	// Finish has in its Piece the reason, and any stop string or token. Its Usage is the sample's.
	Finish
)

// FinishCalls takes the place of [host.FinishStop] in a reply that has called a tool.
const FinishCalls host.FinishReason = "tool_calls"

// Event is the next thing in a sample's reply. Its [Kind] says which fields are set.
type Event struct {
	Kind   Kind
	Sample int
	// Text is never empty in an event that adds to something.
	Text string
	Call Call
	// Broken marks the end of a call that was cut short or is malformed. Its
	// arguments need not be JSON.
	Broken bool
	// Piece is the engine's output for the step, without its text.
	Piece *host.Output
	Usage Usage
}

// Usage counts tokens.
type Usage struct {
	// Prompt includes those that are Cached.
	Prompt, Cached, Output int
}

// Add counts a piece's tokens, and its prompt's if asked to.
func (u *Usage) Add(piece host.Output, withPrompt bool) {
	if withPrompt {
		u.Prompt += len(piece.PromptTokens)
		u.Cached += piece.CachedTokens
	}
	u.Output += len(piece.Tokens)
}

// Answer is a sample's events so far, joined. It must not be copied while it grows.
type Answer struct {
	Blocks []Block
	// Output has all the tokens and logprobs, and the reason to finish, but no text.
	Output host.Output
	Usage  Usage

	last strings.Builder // the text of the last block
}

// Block is a stretch of reasoning or of content, or a call.
type Block struct {
	// Kind is [Reasoning], [Text] or [CallStart].
	Kind   Kind
	Text   string
	Call   Call
	Broken bool
}

// Add takes the sample's next event.
func (a *Answer) Add(e Event) {
	n := len(a.Blocks)
	if e.Kind == CallStart || (e.Kind == Reasoning || e.Kind == Text) && (n == 0 || a.Blocks[n-1].Kind != e.Kind) {
		a.Blocks, n = append(a.Blocks, Block{Kind: e.Kind, Call: e.Call}), n+1
		a.last.Reset()
	}
	a.last.WriteString(e.Text)
	switch e.Kind {
	case Reasoning, Text:
		a.Blocks[n-1].Text = a.last.String()
	case CallArguments:
		a.Blocks[n-1].Call.Arguments = a.last.String()
	case CallEnd:
		a.Blocks[n-1].Broken = e.Broken
	case Tokens:
		a.Output.Append(*e.Piece)
		a.Usage = e.Usage
	}
}

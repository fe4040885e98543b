package turn

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/belay-engine/belay/host"
)

// dialects is the table of dialects. Each has a file, and examples in the tests'
// table. Where several signatures match a template, the first wins.
func dialects() []dialect {
	return []dialect{
		hermes(),
		llama3JSON(),
		qwen3(),
		deepSeekR1(),
	}
}

// dialect is the way in which a family of models writes tool calls, reasoning or both.
type dialect struct {
	// names lists vLLM's names for it. They are values of --tool-call-parser if it
	// has readCalls, and of --reasoning-parser if it has readReasoning.
	names []string
	// signature is a regular expression that recognises the family's chat template, by
	// its text for a conversation with the call probe(depth=1). Some templates only
	// describe their calls, so parsing that text would not do. Without a signature,
	// the dialect is used only when it is named.
	signature string
	// special says that its tags may be special tokens, which the text must then keep.
	special bool

	// readCalls reads all that follows the reasoning, in a reply that may call tools.
	readCalls func(*scanner)
	// forceCalls, if set, returns a constraint that allows one call of the tools, or
	// with many any number above zero, as readCalls reads them.
	forceCalls func(tools []Tool, many bool) (host.Constraint, error)

	// readReasoning reads the reasoning with which a reply begins. It runs on every
	// reply, and learns from the scanner's thinking what the prompt has decided.
	readReasoning func(*scanner)
	// open and close stand round the reasoning. A prompt that ends in one of them
	// has decided whether the model thinks, and a constraint begins after close.
	open, close string
	// thinksUnasked says that the model thinks even when nothing has written open.
	thinksUnasked bool
}

func callDialects() []dialect {
	return slices.DeleteFunc(dialects(), func(d dialect) bool { return d.readCalls == nil })
}

func reasoningDialects() []dialect {
	return slices.DeleteFunc(dialects(), func(d dialect) bool { return d.readReasoning == nil })
}

// choose returns the dialect that a flag names. Without a name it returns the one
// whose signature is in the template's text, or else the zero dialect.
func choose(among []dialect, flag, name, probe string) (dialect, error) {
	var names []string
	for _, d := range among {
		if slices.Contains(d.names, name) || name == "" && d.signature != "" && regexp.MustCompile(d.signature).MatchString(probe) {
			return d, nil
		}
		names = append(names, d.names...)
	}
	if name == "" {
		return dialect{}, nil
	}
	slices.Sort(names)
	return dialect{}, fmt.Errorf("%s is %q, but must be one of %s", flag, name, strings.Join(names, ", "))
}

// thinking says whether a reply begins with reasoning.
type thinking int

const (
	// doesNotThink means that the prompt has closed the reasoning, or the model has none.
	doesNotThink thinking = iota
	// mayThink means that the reply has reasoning only if it opens it.
	mayThink
	// thinks means that the reply begins within the reasoning.
	thinks
)

// syntax says how to read the replies to one request.
type syntax struct {
	// Either dialect is zero if the replies have nothing of its kind.
	calls, reasoning dialect
	thinking         thinking
	// tools holds the JSON schema of each offered tool's parameters, or "", by its name.
	tools map[string]string
}

// scanned reports whether any dialect reads the replies.
func (s *syntax) scanned() bool { return s.reasoning.readReasoning != nil || s.calls.readCalls != nil }

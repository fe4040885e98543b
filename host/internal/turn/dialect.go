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
		qwen3Coder(), glm(), hermes(), deepSeekV3(), deepSeekV31(), deepSeekV32(), kimiK2(), miniMaxM2(),
		mistral(), granite(), pythonic(), llama3JSON(),
		harmony(),
		mistralReasoning(), graniteReasoning(), think(), deepSeekR1(), miniMaxAppendThink(),
	}
}

// dialect is the way in which a family of models writes tool calls, reasoning or both.
type dialect struct {
	// names lists vLLM's names for it. They are values of --tool-call-parser if it
	// has readCalls, and of --reasoning-parser if it has readReasoning.
	names []string
	// signature is a regular expression that recognises the family's chat template, by
	// its text for conversations with reasoning and the call probe(depth=1). Some
	// templates only describe their calls, so parsing that text would not do. Without
	// a signature, the dialect is used only when it is named.
	signature string
	// tags holds all of its markup that may be special tokens, which the text must keep.
	tags []string

	// readCalls reads all that follows the reasoning, in a reply that may call tools.
	readCalls func(*scanner)
	// openers lists the tags with which calls may begin in the midst of other text.
	openers []string
	// closer, if set, is the tag after which content may go on.
	closer string
	// callID, if set, returns the id that the model expects of a conversation's nth call.
	callID func(name string, n int) string
	// spellCalls, if set, returns past calls as text, for a template that would leave them out.
	spellCalls func([]Call) string
	// adapt, if set, returns a conversation in a shape that the family's template takes.
	adapt func(Conversation) Conversation
	// form returns calls as the model writes them, and as readCalls reads them.
	form func(*former) host.Part
	// untagged, if set, returns the texts that give away a call without an opener.
	untagged func([]Tool) []string

	// readReasoning reads the reasoning with which a reply begins. It runs on every
	// reply, and learns from the scanner's thinking what the prompt has decided.
	readReasoning func(*scanner)
	// open and close stand round the reasoning. A prompt that ends in one of them
	// has decided whether the model thinks, and a constraint leaves the text between them free.
	open, close string
	// padding holds the characters that may stand next to them, and belong to neither side.
	padding string
	// variants lists other tags that the family may put round the reasoning.
	variants []host.Span
	// answerHeader, if set, precedes the content of every reply.
	answerHeader string
	// thinksUnasked says that the model thinks even when nothing has written open.
	thinksUnasked bool
}

func (d dialect) shownIn(probe string) bool {
	return d.signature != "" && regexp.MustCompile(d.signature).MatchString(probe)
}

func callDialects() []dialect {
	return slices.DeleteFunc(dialects(), func(d dialect) bool { return d.readCalls == nil })
}

func reasoningDialects() []dialect {
	return slices.DeleteFunc(dialects(), func(d dialect) bool { return d.readReasoning == nil })
}

// NoParser is the value of either parser's flag that leaves replies as they are.
const NoParser = "none"

// ParserNames returns the values of --tool-call-parser and of --reasoning-parser.
func ParserNames() (calls, reasoning []string) {
	return namesOf(callDialects()), namesOf(reasoningDialects())
}

func namesOf(among []dialect) (names []string) {
	for _, d := range among {
		names = append(names, d.names...)
	}
	slices.Sort(names)
	return append(names, NoParser)
}

// choose returns the dialect that a flag names. Without a name it returns the one
// whose signature is in the template's text, or else the zero dialect.
func choose(among []dialect, flag, name, probe string) (dialect, error) {
	for _, d := range among {
		if slices.Contains(d.names, name) || name == "" && d.shownIn(probe) {
			return d, nil
		}
	}
	if name == "" || name == NoParser {
		return dialect{}, nil
	}
	return dialect{}, fmt.Errorf("%s is %q, but must be one of %s", flag, name, strings.Join(namesOf(among), ", "))
}

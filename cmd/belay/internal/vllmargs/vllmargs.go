// Package vllmargs turns a command line that follows vLLM's rules into one that
// kong reads, and deals with the flags of vLLM that Belay does not have.
//
// Struct tags extend kong's. A flag with nargs:"+" takes every word up to the
// next flag, and a repeat replaces them unless it is also repeatable:"". One
// with placeholder:"JSON" takes dotted keys. In a config file, one with
// objects:"" takes mappings, and gets each as JSON.
package vllmargs

import (
	"errors"
	"fmt"
	"slices"

	"github.com/alecthomas/kong"
)

const (
	configFlag = "config"
	modelFlag  = "model"
)

// Rewrite returns args, which begin with one of parser's commands, in kong's
// form, and the names of the flags that it dropped for having no meaning in
// Belay. It changes nothing for a command without a --config flag.
//
// The error has a line for every flag that is unknown, unsupported or malformed,
// whether on the command line or in the config file.
func Rewrite(parser *kong.Kong, args []string) (rewritten, ignored []string, err error) {
	c, ok := findCommand(parser.Model, args)
	if !ok {
		return args, nil, nil
	}
	line, lineErr := c.scan(args[1:])
	options, fileErr := c.withConfigFile(line.options)
	options, repeatErr := resolveRepeats(options)
	problems := []error{lineErr, fileErr, repeatErr}

	var flags []string
	for _, o := range options {
		switch {
		case o.own != nil:
			flags = append(flags, o.args()...)
		case o.name == modelFlag:
			if len(line.positional) == 0 {
				line.positional = o.values
			} else if o.origin == "" && o.values[0] != line.positional[0] && len(line.unknown) == 0 {
				// After an unknown flag, a word could be that flag's value, and a secret.
				problems = append(problems, fmt.Errorf("two models are given, %s and --model %s", line.positional[0], o.values[0]))
			}
		case o.feature.Name == "":
			ignored = append(ignored, "--"+o.name)
		case !o.isNeutral():
			problems = append(problems, o.refusal())
		}
	}
	for _, flag := range line.unknown {
		problems = append(problems, unknownFlag(parser, args[0], flag))
	}
	if err := errors.Join(problems...); err != nil {
		return nil, nil, err
	}
	if len(line.positional) > 0 {
		flags = append(flags, "--")
	}
	return slices.Concat(args[:1], flags, line.positional), ignored, nil
}

// unknownFlag returns kong's error for a flag, which suggests the nearest names.
func unknownFlag(parser *kong.Kong, command, flag string) error {
	if trace, err := kong.Trace(parser, []string{command, flag}); err == nil && trace.Error != nil {
		return trace.Error
	}
	return fmt.Errorf("unknown flag %s", flag)
}

// spec says how a flag is written and whose it is.
type spec struct {
	name  string
	arity arity
	// own is nil unless the command has the flag.
	own *kong.Flag
	// feature and neutral are those of a flag in the table.
	feature Feature
	neutral []string
}

// isJSON reports whether the flag may be given as a map or by dotted keys.
func (s spec) isJSON() bool {
	return s.arity == oneValue && s.name != modelFlag && (s.own == nil || s.own.PlaceHolder == "JSON")
}

// takesNone reports whether the flag is the command's own, and Python's None leaves it unset.
func (s spec) takesNone() bool {
	return s.own != nil && (s.isJSON() || slices.Contains([]string{"quantization", "tokenizer", "tokenizer-revision"}, s.name))
}

// accumulates reports whether a repeat adds to the flag's earlier values.
func (s spec) accumulates() bool {
	return s.own != nil && (s.own.IsCumulative() && s.arity == oneValue || s.own.Tag.Has("repeatable"))
}

// command holds a command's flags by every spelling, dashes included.
type command map[string]spec

func findCommand(app *kong.Application, args []string) (command, bool) {
	i := slices.IndexFunc(app.Children, func(n *kong.Node) bool { return len(args) > 0 && n.Name == args[0] })
	if i < 0 {
		return nil, false
	}
	node, c := app.Children[i], command{}
	for _, feature := range Table() {
		for _, flag := range feature.Flags {
			c["--"+flag.Name] = spec{name: flag.Name, arity: flag.arity, feature: feature, neutral: flag.Neutral}
		}
	}
	if len(node.Positional) > 0 && node.Positional[0].Name == modelFlag {
		c["--"+modelFlag] = spec{name: modelFlag, arity: oneValue}
	}
	for _, flag := range slices.Concat(app.Flags, node.Flags) {
		s := spec{name: flag.Name, arity: oneValue, own: flag}
		if flag.IsBool() {
			s.arity = noValue
		} else if flag.Tag.Get("nargs") == "+" {
			s.arity = manyValues
		}
		c["--"+flag.Name] = s
		if flag.Short != 0 {
			c["-"+string(flag.Short)] = s
		}
	}
	for short, name := range ShortNames() {
		if s, ok := c["--"+name]; ok && c[short].own == nil {
			c[short] = s
		}
	}
	_, ok := c["--"+configFlag]
	return c, ok
}

// option is one use of a flag. A switch has the value "true" or "false".
type option struct {
	spec
	// keys are the dotted keys after the name.
	keys   []string
	values []string
	// origin is the file and line, or empty on the command line.
	origin string
}

func (o option) args() []string {
	args := slices.Clone(o.values)
	for i := range args {
		// A type with its own decoder takes the words that follow.
		if i == 0 || o.own.IsCumulative() {
			args[i] = "--" + o.name + "=" + args[i]
		}
	}
	return args
}

// errorf never shows the option's values, which may be secrets.
func (o option) errorf(format string, args ...any) error {
	err := fmt.Errorf("--%s %w", o.name, fmt.Errorf(format, args...))
	if o.origin != "" {
		return fmt.Errorf("%s: %w", o.origin, err)
	}
	return err
}

// resolveRepeats leaves each flag's last use, with dotted keys merged into the
// object before them. It leaves out the uses that its error names.
func resolveRepeats(options []option) ([]option, error) {
	var resolved []option
	var problems []error
	for _, o := range options {
		earlier := ""
		resolved = slices.DeleteFunc(resolved, func(e option) bool {
			replaced := e.name == o.name && (!o.accumulates() || e.origin != o.origin)
			if replaced && len(e.values) > 0 {
				earlier = e.values[0]
			}
			return replaced
		})
		if o.keys != nil {
			object, err := setKey(earlier, o.keys, o.values[0])
			if err != nil {
				problems = append(problems, o.errorf("%w", err))
				continue
			}
			o.values = []string{object}
		} else if o.takesNone() && (o.values[0] == "None" || o.isJSON() && o.values[0] == "none") {
			o.values = []string{""}
		}
		resolved = append(resolved, o)
	}
	return resolved, errors.Join(problems...)
}

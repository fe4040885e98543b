package vllmargs

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/belay-engine/belay/internal/textfile"
)

// withConfigFile puts the options of the last --config before the command line's.
// It leaves out those that its error names.
func (c command) withConfigFile(options []option) ([]option, error) {
	for _, o := range slices.Backward(options) {
		if o.name == configFlag {
			fromFile, err := c.readFile(o.values[0])
			return append(fromFile, options...), err
		}
	}
	return options, nil
}

func (c command) readFile(path string) ([]option, error) {
	text, err := textfile.Read(path)
	if err != nil {
		return nil, fmt.Errorf("--config: %w", err)
	}
	settings, err := decodeSettings(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	var options []option
	inFileOrder := func(a, b string) int { return cmp.Or(settings[a].Line-settings[b].Line, strings.Compare(a, b)) }
	for _, key := range slices.SortedFunc(maps.Keys(settings), inFileOrder) {
		node := settings[key]
		if o, problem := c.readSetting(key, &node, fmt.Sprintf("%s:%d", path, node.Line)); problem != nil {
			err = errors.Join(err, problem)
		} else if len(o.values) > 0 {
			options = append(options, o)
		}
	}
	return options, err
}

func (c command) readSetting(key string, node *yaml.Node, origin string) (option, error) {
	o, negated, ok := c.lookUp("--" + key)
	o.origin = origin
	switch {
	case !ok:
		return o, fmt.Errorf("%s: %q is not the name of a flag", origin, key)
	case o.name == configFlag:
		return o, o.errorf("cannot be set in a config file")
	}
	var err error
	if o.values, err = o.decode(node); err != nil {
		return o, o.errorf("%w", err)
	}
	if len(o.values) > 0 {
		err = o.finish(negated)
	}
	return o, err
}

func decodeSettings(text string) (settings map[string]yaml.Node, err error) {
	decoder := yaml.NewDecoder(strings.NewReader(text))
	for {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, fmt.Errorf("%w (check the quotes, and indent with spaces)", err)
		}
		switch root := document.Content[0]; {
		case root.ShortTag() == "!!null":
		case settings != nil:
			return nil, fmt.Errorf("line %d begins a second YAML document, but there may be only one", root.Line)
		case root.Kind != yaml.MappingNode:
			return nil, errors.New(`expected a line of the form "flag-name: value" for each flag`)
		default:
			if err := root.Decode(&settings); err != nil {
				return nil, err
			}
		}
	}
	// A failed export must not start a server without its key.
	if settings == nil {
		return nil, errors.New("the file sets no flag")
	}
	return settings, nil
}

// decode returns the values in a setting; null and an empty list have none.
func (s spec) decode(node *yaml.Node) ([]string, error) {
	switch {
	case node.Kind == yaml.AliasNode:
		return s.decode(node.Alias)
	case node.ShortTag() == "!!null":
		return nil, nil
	case node.Kind == yaml.ScalarNode:
		return []string{node.Value}, nil
	case node.Kind == yaml.SequenceNode && s.own != nil && (s.arity == manyValues || s.accumulates()):
		return s.decodeList(node.Content)
	case s.isJSON(), s.takesObjects(), s.own == nil && s.arity == manyValues:
		var value any
		if err := node.Decode(&value); err != nil {
			return nil, fmt.Errorf("cannot be read: %w", err)
		}
		text, err := json.Marshal(value)
		if err != nil {
			return nil, fmt.Errorf("has no JSON form: %w", err)
		}
		return []string{string(text)}, nil
	}
	return nil, errors.New("takes a plain value; put it in quotes if it begins with { or [")
}

func (s spec) decodeList(items []*yaml.Node) (values []string, err error) {
	for _, item := range items {
		if kind := cmp.Or(item.Alias, item).Kind; kind != yaml.ScalarNode && (kind != yaml.MappingNode || !s.takesObjects()) {
			return nil, errors.New("takes a list of plain values")
		}
		value, err := s.decode(item)
		if err != nil {
			return nil, err
		}
		values = append(values, value...)
	}
	return values, nil
}

// takesObjects reports whether each of the flag's values may be a JSON object.
func (s spec) takesObjects() bool { return s.own != nil && s.own.Tag.Has("objects") }

package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const (
	releasedA = `package a
import "example.com/m/b"
type Config struct{ Size int; Kinds map[string][]b.Kind }
func (Config) Withdrawn() {}
type Engine struct{ private Private }
func (*Engine) Run(func(Step)) {}
type Step interface{ Do() }
type Private struct{ Field int }
func New(Config) *Engine { return nil }
func Unlisted() {}
`
	releasedB = `package b
type Kind int
const First Kind = 1
const Other = 2
`
)

func write(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func module(t *testing.T, edit *strings.Replacer) string {
	return write(t, map[string]string{"go.mod": "module example.com/m\n", "a/a.go": edit.Replace(releasedA), "b/b.go": edit.Replace(releasedB)})
}

func TestOnlyABreakOfAPromisedNameFails(t *testing.T) {
	released := module(t, strings.NewReplacer())
	list := filepath.Join(write(t, map[string]string{"list": "# A comment.\na New\naccept a Config.Withdrawn: removed\n"}), "list")
	for name, c := range map[string]struct{ from, to, want string }{
		"a listed function":           {"func New", "func Make", "a New: removed"},
		"a parameter's field":         {"Size int", "Size int64", "a Config.Size: changed from int to int64"},
		"a result's method":           {"Run(", "Start(", "a (*Engine).Run: removed"},
		"a callback's interface":      {"Do()", "Do(); More()", "a Step.More: added"},
		"another package's constant":  {"First Kind = 1", "First Kind = 3", "b First: value changed from 1 to 3"},
		"an added field":              {"Size int", "Size, More int", ""},
		"an unlisted function":        {"Unlisted", "Renamed", ""},
		"an unrelated constant":       {"Other", "Renamed", ""},
		"the type of a private field": {"Field int", "Field string", ""},
		"an accepted break":           {"Withdrawn", "withdrawn", ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			broken, err := check(list, released, module(t, strings.NewReplacer(c.from, c.to)))
			if got := strings.Join(broken, "\n"); err != nil || got != c.want {
				t.Errorf("got %q and the error %v, want %q", got, err, c.want)
			}
		})
	}
}

func TestAMisspeltNameIsAnError(t *testing.T) {
	tree := module(t, strings.NewReplacer())
	_, err := check(filepath.Join(write(t, map[string]string{"list": "a Nwe\n"}), "list"), tree, tree)
	if err == nil || !strings.Contains(err.Error(), "a has no exported name Nwe") {
		t.Errorf("got the error %v", err)
	}
}

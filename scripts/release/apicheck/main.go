// Command apicheck fails if a promised Go name has changed incompatibly.
//
//	apicheck LIST RELEASED_TREE TODAYS_TREE
//
// LIST holds the promised names. The comparison is apidiff's.
package main

import (
	"errors"
	"fmt"
	"go/types"
	"os"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/packages"
)

func main() {
	if len(os.Args) != 4 {
		fmt.Fprintln(os.Stderr, "usage: apicheck LIST RELEASED_TREE TODAYS_TREE")
		os.Exit(2)
	}
	broken, err := check(os.Args[1], os.Args[2], os.Args[3])
	if len(broken) > 0 {
		err = fmt.Errorf("incompatible with the release:\n%s", strings.Join(broken, "\n"))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "apicheck:", err)
		os.Exit(1)
	}
	fmt.Println("The promised Go names are compatible with the release.")
}

// check returns a line for each incompatible change to a promised name.
func check(listFile, releasedTree, todaysTree string) ([]string, error) {
	text, err := os.ReadFile(listFile)
	if err != nil {
		return nil, err
	}
	list := parseList(string(text))
	released, err := load(releasedTree)
	if err != nil {
		return nil, err
	}
	today, err := load(todaysTree)
	if err != nil {
		return nil, err
	}
	promised, err := list.reachable(released, today)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", listFile, err)
	}

	var broken []string
	for dir, old := range released {
		if !slices.ContainsFunc(old.Scope().Names(), func(name string) bool { return promised[old.Scope().Lookup(name)] }) {
			continue
		}
		if today[dir] == nil {
			broken = append(broken, dir+": the package was removed")
			continue
		}
		for _, change := range apidiff.Changes(old, today[dir]).Changes {
			// A message that names nothing known counts as a break.
			subject := old.Scope().Lookup(identifier.FindString(change.Message))
			line := dir + " " + change.Message
			if !change.Compatible && (subject == nil || !subject.Exported() || promised[subject]) && !slices.Contains(list.accepted, line) {
				broken = append(broken, line)
			}
		}
	}
	slices.Sort(broken)
	return broken, nil
}

// identifier finds the top-level name that a message of apidiff's starts with, as
// in "(*Engine).Close: removed".
var identifier = regexp.MustCompile(`\w+`)

// load returns the packages of a module that others can import, by folder.
func load(tree string) (map[string]*types.Package, error) {
	listed, err := packages.Load(&packages.Config{Dir: tree, Mode: packages.NeedName}, "./...")
	if err != nil {
		return nil, err
	}
	var public []string
	for _, p := range listed {
		if p.Name != "main" && !slices.Contains(strings.Split(p.PkgPath, "/"), "internal") {
			public = append(public, p.PkgPath)
		}
	}
	loaded, err := packages.Load(&packages.Config{Dir: tree, Mode: packages.NeedName | packages.NeedModule | packages.NeedImports | packages.NeedTypes}, public...)
	if err != nil {
		return nil, err
	}
	if packages.PrintErrors(loaded) > 0 {
		return nil, errors.New(tree + " does not build")
	}
	byDir := map[string]*types.Package{}
	for _, p := range loaded {
		byDir[strings.TrimPrefix(p.PkgPath, p.Module.Path+"/")] = p.Types
	}
	return byDir, nil
}

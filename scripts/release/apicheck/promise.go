package main

import (
	"fmt"
	"go/types"
	"strings"
)

// list is the content of the file of promised names.
type list struct {
	// names holds top-level names by their package's folder. "*" stands for all.
	names map[string][]string
	// accepted holds the breaks that were made on purpose, as check prints them.
	accepted []string
}

func parseList(text string) list {
	l := list{names: map[string][]string{}}
	for line := range strings.Lines(text) {
		switch words := strings.Fields(line); {
		case len(words) == 0 || strings.HasPrefix(words[0], "#"):
		case words[0] == "accept":
			l.accepted = append(l.accepted, strings.Join(words[1:], " "))
		default:
			l.names[words[0]] = append(l.names[words[0]], words[1:]...)
		}
	}
	return l
}

// reachable returns the release's listed names, and every top-level name that a
// program meets through them. A name that came after the release has nothing to
// be compared with yet.
func (l list) reachable(released, today map[string]*types.Package) (nameSet, error) {
	set := nameSet{}
	for dir, names := range l.names {
		for _, name := range names {
			found := lookUp(released[dir], name)
			if len(found) == 0 && len(lookUp(today[dir], name)) == 0 {
				return nil, fmt.Errorf("%s has no exported name %s", dir, name)
			}
			for _, object := range found {
				set.add(object)
			}
		}
	}
	return set, nil
}

func lookUp(p *types.Package, pattern string) (found []types.Object) {
	if p == nil {
		return nil
	}
	for _, name := range p.Scope().Names() {
		if object := p.Scope().Lookup(name); object.Exported() && (pattern == "*" || pattern == name) {
			found = append(found, object)
		}
	}
	return found
}

type nameSet map[types.Object]bool

// add adds a top-level name with all that it exposes. A type brings its constants.
func (s nameSet) add(object types.Object) {
	if s[object] || object.Pkg() == nil {
		return
	}
	s[object] = true
	t := object.Type()
	s.walk(t)
	if _, ok := object.(*types.TypeName); !ok {
		return
	}
	s.walk(t.Underlying())
	for method := range types.NewMethodSet(types.NewPointer(t)).Methods() {
		s.walkMember(method.Obj())
	}
	for _, other := range lookUp(object.Pkg(), "*") {
		if _, ok := other.(*types.Const); ok && other.Type() == t {
			s[other] = true
		}
	}
}

func (s nameSet) walkMember(member types.Object) {
	if field, ok := member.(*types.Var); member.Exported() || ok && field.Embedded() {
		s.walk(member.Type())
	}
}

// walk adds the named types that t is made of.
func (s nameSet) walk(t types.Type) {
	switch t := t.(type) {
	case *types.Alias:
		s.add(t.Obj())
		s.walk(t.Rhs())
	case *types.Named:
		s.add(t.Obj())
		for argument := range t.TypeArgs().Types() {
			s.walk(argument)
		}
	case *types.TypeParam:
		s.walk(t.Constraint())
	case *types.Struct:
		for field := range t.Fields() {
			s.walkMember(field)
		}
	case *types.Interface:
		for embedded := range t.EmbeddedTypes() {
			s.walk(embedded)
		}
		for method := range t.Methods() {
			s.walkMember(method)
		}
	case *types.Signature:
		s.walk(t.Params())
		s.walk(t.Results())
	case *types.Tuple:
		for variable := range t.Variables() {
			s.walk(variable.Type())
		}
	case *types.Map:
		s.walk(t.Key())
		s.walk(t.Elem())
	case interface{ Elem() types.Type }:
		s.walk(t.Elem())
	}
}

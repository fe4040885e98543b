package httpapi

import (
	"net/http"
	"slices"
	"strings"
)

// chooseModel takes the model that a request names: the base model under any of its
// names or none, or a LoRA adapter.
func (x *Exchange) chooseModel(name string) error {
	s := x.service
	if name == "" || slices.Contains(s.Names, name) {
		x.Model = s.Names[0]
		return nil
	}
	for _, a := range s.Engine.Adapters() {
		if a.Name == name {
			x.Model, x.adapter = a.Name, a.Name
			return nil
		}
	}
	return s.NoSuchModel(name)
}

// NoSuchModel returns the 404 for a name that is neither the model's nor an adapter's.
func (s *Service) NoSuchModel(name string) error {
	names := slices.Clone(s.Names)
	for _, a := range s.Engine.Adapters() {
		names = append(names, a.Name)
	}
	return Errorf(http.StatusNotFound, "model", "The model `%s` does not exist. This server has: %s", Excerpt(name), strings.Join(names, ", "))
}

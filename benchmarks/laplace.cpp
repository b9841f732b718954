// The models of laplace.py, for TMB. With `flag` zero it is the prior alone.
#include <TMB.hpp>

template <class Type>
Type objective_function<Type>::operator()() {
  DATA_VECTOR(y);
  DATA_SPARSE_MATRIX(L);
  DATA_SPARSE_MATRIX(I);
  DATA_INTEGER(flag);
  PARAMETER_VECTOR(p);
  PARAMETER_VECTOR(x);

  Type ground = p.size() > 2 ? exp(p(2)) : Type(0.1);
  Eigen::SparseMatrix<Type> Q = L + ground * I;
  Type energy = exp(p(1)) * density::GMRF(Q, false).Quadform(x) / 2;
  energy -= Type(x.size()) * p(1) / 2;
  if (flag == 0) return energy;
  vector<Type> rate = exp(p(0) + x);
  return energy - dpois(y, rate, true).sum();
}

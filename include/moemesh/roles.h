/* What memory is to a model that is cut into slices. A slice is one NUMA node of one rank. */
#ifndef MOEMESH_ROLES_H
#define MOEMESH_ROLES_H

/* NOLINTNEXTLINE(modernize-use-using): this is C. */
typedef enum moemesh_role {
  /* Weights. Those of the first three are cut as the role says, and end in a sum over the slices.
   */
  MOEMESH_ROLE_BY_HEAD,   /* columns, by the heads of the attention or recurrence before it */
  MOEMESH_ROLE_BY_WIDTH,  /* columns */
  MOEMESH_ROLE_EXPERTS,   /* a stack of down projections, which takes its gate and up with it */
  MOEMESH_ROLE_ROWS,      /* each slice holds the rows that it needs, or a part if only one does */
  MOEMESH_ROLE_AS_NEEDED, /* each slice holds the rows that it needs */
  /* Arrays. */
  MOEMESH_ROLE_CONSTANT, /* each rank that needs it gets a copy once */
  MOEMESH_ROLE_STATE,    /* rows that programs write; each slice holds the columns that it needs */
  MOEMESH_ROLE_FIXED     /* it stays where it is, and the first slice runs the ops on it */
} moemesh_role;

#endif
